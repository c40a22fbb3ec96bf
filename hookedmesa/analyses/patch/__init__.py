"""In which layer do two policies differ? `mesa/patching/` makes `patch` of this audit."""
