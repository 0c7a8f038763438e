"""Access control, the HTTP server and page assets, shared by serving and labelling."""
