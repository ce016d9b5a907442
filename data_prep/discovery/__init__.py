"""Discovery of the images in a directory tree, a zip or a table, each with its label, patient and name."""
