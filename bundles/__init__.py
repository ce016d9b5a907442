"""The MONAI bundles. This is a package only so that they are installed with the code."""
