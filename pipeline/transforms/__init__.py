"""The transforms that the bundles add to those of MONAI."""
