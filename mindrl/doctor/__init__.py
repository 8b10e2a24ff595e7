"""`mindrl doctor`: what is installed, and whether the devices compute what they should, alone and in a recipe."""
