"""What a maze is: its generator, pictures, and the parsing and scoring of answers."""
