"""Networks that timm lacks, and variants of those it has. Importing this package registers them with timm."""
