from quantern.cli import main

main()
