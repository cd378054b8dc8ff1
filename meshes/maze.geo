// A maze of 5 by 4 with two ways through: a rectangle less its walls.
SetFactory("OpenCASCADE");
Rectangle(1) = {0, 0, 0, 5, 4};
Rectangle(2) = {1.1, 0, 0, 0.2, 2.9};
Rectangle(3) = {2.4, 1, 0, 0.2, 2};
Rectangle(4) = {3.7, 1.1, 0, 0.2, 2.9};
BooleanDifference(5) = {Surface{1}; Delete;}{Surface{2, 3, 4}; Delete;};
Physical Surface("floor") = {5};
Physical Curve("walls") = {Boundary{Surface{5};}};
Mesh.MeshSizeMax = 0.6;
