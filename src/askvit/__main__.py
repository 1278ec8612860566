from askvit.cli import main

main()
