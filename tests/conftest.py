import signal

# A shell starts a background job with SIGINT ignored. Children would inherit that, and the tests
# of Ctrl-C would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)
