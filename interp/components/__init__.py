"""What a cache says of single heads and of sparse features."""
