from foveal.cli.main import main

main()
