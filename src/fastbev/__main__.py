from fastbev.cli import main

main()
