"""The web page of `messenger dashboard`."""
