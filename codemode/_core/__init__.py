"""The engine. Every worker loads this file, so it imports nothing."""
