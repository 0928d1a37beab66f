"""What is a group? Each rule gives the ranges and the labels of one dimension."""
