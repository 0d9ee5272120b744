"""Detection and alignment of faces and bodies."""
