"""The `otoflow` command. Slow imports stay inside the commands, so that it starts quickly."""
