from foveal.cli.entry import main

main()
