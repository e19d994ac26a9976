//! Hosts language models that are too big for one GPU.
