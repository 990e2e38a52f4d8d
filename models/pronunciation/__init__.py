"""From spelling to pronunciation, by an encoder-decoder with attention that has no padding anywhere."""
