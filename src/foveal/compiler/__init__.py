"""Write a checkpoint as a Foveal folder."""
