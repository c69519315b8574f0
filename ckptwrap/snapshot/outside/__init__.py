"""What a forward reaches outside its module and arguments: globals, closure variables and class attributes."""
