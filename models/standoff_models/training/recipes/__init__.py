"""One module for each `standoff train` recipe, and the losses that they share."""
