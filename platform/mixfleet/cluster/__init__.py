"""Starting, finding and stopping the Ray nodes of this host."""
