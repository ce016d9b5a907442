"""File names, atomic writes, subsampling and redaction."""
