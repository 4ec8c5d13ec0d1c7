"""Finding data sets, listing their images and turning files into pixels."""
