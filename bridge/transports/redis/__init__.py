"""Redis streams, in the layout that Symfony uses."""
