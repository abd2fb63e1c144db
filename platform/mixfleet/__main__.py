from mixfleet.cli.main import main

main()
