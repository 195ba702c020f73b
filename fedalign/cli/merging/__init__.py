"""What `fedalign barrier`, `fuse` and `star` do: `fedalign.fusion`, joined to a config, its data and files."""
