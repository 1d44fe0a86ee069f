import sys

from codemode.cli import script

sys.exit(script())
