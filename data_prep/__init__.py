"""Users' files to arrays with geometry, and back. Never imports torch or MONAI."""
