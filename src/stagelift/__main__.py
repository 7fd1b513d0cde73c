from stagelift.cli import main

main()
