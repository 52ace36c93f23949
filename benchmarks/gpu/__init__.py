"""`make gpu`: all that one short run on a GPU can tell, the most important first."""
