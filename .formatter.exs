[
  inputs: ["{mix,.formatter}.exs", "{bench,config,examples,lib,mix,scripts,test}/**/*.{ex,exs}"],
  locals_without_parens: [
    defn: 2,
    defnp: 2,
    deftransform: 2,
    deftransformp: 2,
    while: 3,
    on: 2,
    on: 3
  ]
]
