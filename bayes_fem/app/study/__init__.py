"""What the commands `refine` and `contraction` share: meshes, resuming and saving."""
