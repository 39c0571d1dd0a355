from shuffledet.cli import main

main()
