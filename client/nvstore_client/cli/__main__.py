from nvstore_client.cli.main import main

main()
