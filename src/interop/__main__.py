import sys

from interop._cli.main import main

sys.exit(main())
