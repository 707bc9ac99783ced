from otoflow_cli.main import main

main()
