"""--probe: a head that is fitted on a backbone's features of clean training images, called the bank."""
