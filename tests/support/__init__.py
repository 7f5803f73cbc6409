"""What tests share. They import this package, and never each other."""
