"""One module for each network and its variants."""
