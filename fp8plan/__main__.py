from fp8plan.cli.app import main

main()
