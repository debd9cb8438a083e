from streamq.cli.main import main

main(prog_name="streamq")
