"""What a file shows about itself: declarations, tile sizes, scale order, missing blocks and unfinished downloads."""
