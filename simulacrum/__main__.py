from simulacrum.cli import main

main()
