from mixedq.cli import main

main()
