from opweld.cli import main

main()
