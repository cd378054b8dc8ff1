"""Gmsh's .geo language, cut down to geometry: the whole of it can run commands and write files."""

import re

from zakai.errors import InputError

_WORDS = """
    SetFactory Point Line Curve Circle Ellipse Spline BSpline Bezier Loop Wire Plane Ruled Surface Volume Physical
    Rectangle Disk Box Sphere Cylinder Cone Torus Wedge ThruSections Fillet Chamfer Compound Using
    BooleanUnion BooleanDifference BooleanIntersection BooleanFragments Delete Recursive Coherence
    Extrude Layers Translate Rotate Dilate Symmetry Affine Duplicata Boundary CombinedBoundary PointsOf BoundingBox
    Transfinite Progression Bump Recombine Left Right Alternate Periodic Reverse ReverseMesh Smoother
    Characteristic Length MeshSize For In EndFor If ElseIf Else EndIf
    newp newl newc newll newcl news newsl newv newreg
    Pi Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Tanh Exp Log Log10 Sqrt Abs Fabs Floor Ceil Round Fmod Modulo Hypot
    Min Max Mesh Algorithm Algorithm3D ElementOrder SecondOrderIncomplete SecondOrderLinear HighOrderOptimize Optimize
    OptimizeNetgen Smoothing RecombineAll RecombinationAlgorithm SubdivisionAlgorithm MshFileVersion MeshSizeMin
    MeshSizeMax MeshSizeFactor MeshSizeFromPoints MeshSizeFromCurvature MeshSizeExtendFromBoundary
    CharacteristicLengthMin CharacteristicLengthMax CharacteristicLengthFactor CharacteristicLengthFromPoints
    CharacteristicLengthFromCurvature CharacteristicLengthExtendFromBoundary
    Background Field Distance Threshold MathEval Ball Constant Restrict F InField IField FieldsList PointsList
    CurvesList SurfacesList VolumesList NodesList EdgesList Sampling SizeMin SizeMax LcMin LcMax DistMin DistMax Sigmoid
    StopAtDistMax VIn VOut XMin XMax YMin YMax ZMin ZMax XCenter YCenter ZCenter Radius Thickness
"""
_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)
      | (?P<text>"[^"'\\;\n]*")
      | (?P<word>[A-Za-z_]\w*)
      | (?P<plain>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|/(?!\*)|[-+*^%=<>!&|?:;,.(){}\[\]\#~\s])
      | .""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ASSIGNED = re.compile(r"\bFor\s+(\w+)|(?<![\w.])(\w+)\s*(?:\[[^\[\]]*\]|\([^()]*\)|~\{[^{}]*\})?\s*[-+]?=(?!=)")


def plain_geometry(script: str) -> str:
    """The script without comments and with its variables renamed, so that Gmsh sees no keyword but those above."""
    words, variables = set(_WORDS.split()), {a or b for a, b in _ASSIGNED.findall(script)}

    def rewrite(match: re.Match[str]) -> str:
        token, kind = match.group(), match.lastgroup
        if kind == "comment":
            return " " + "\n" * token.count("\n")
        if kind == "word" and token in variables and token not in words:
            return f"_{token}"
        # Gmsh skips a branch by searching for its end, inside strings too.
        if kind == "plain" or token in words or (kind == "text" and not re.search(r"Else|EndIf|EndFor", token)):
            return token
        line = script.count("\n", 0, match.start()) + 1
        raise InputError(
            f"line {line}: {token[:40]!r} is not plain geometry; remove it, or run Gmsh yourself and give the .msh file"
        )

    return _TOKEN.sub(rewrite, script) + "\n"
