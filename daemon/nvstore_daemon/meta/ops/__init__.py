"""Operations: plain functions of a transaction and a request, with no I/O of their own."""
