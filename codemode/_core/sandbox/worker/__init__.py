"""The launcher and the workers that it starts. They import no other layer but `_util`."""
