from kbisect.cli.main import main

main()
