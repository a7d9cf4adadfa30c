"""Other frameworks' signatures over rlcore's ops."""
