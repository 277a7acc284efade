defmodule EXLA.Arguments do
  @moduledoc false
  # Checks that turn a caller's mistake into an `ArgumentError` that names it.

  @doc "Like `Keyword.validate!/2`, but also for what is not a list."
  @spec options!(term, [atom | {atom, term}]) :: keyword
  def options!(options, allowed) do
    if Keyword.keyword?(options),
      do: Keyword.validate!(options, allowed),
      else: expected!("options as a keyword list", options)
  end

  @spec one_of!(keyword, atom, [value]) :: value when value: term
  def one_of!(options, key, allowed) do
    if options[key] in allowed do
      options[key]
    else
      raise ArgumentError,
            "#{inspect(key)} must be one of #{inspect(allowed)}, got: #{inspect(options[key])}"
    end
  end

  @doc "The name of a publication or a group, as a string."
  @spec name!(term) :: String.t()
  def name!(name) when is_binary(name) or is_atom(name) do
    if byte_size(to_string(name)) in 1..120,
      do: to_string(name),
      else: raise(ArgumentError, "a name must have from 1 to 120 bytes, got: #{inspect(name)}")
  end

  def name!(other), do: expected!("a name, which is a string or an atom", other)

  @doc "An absolute path. Any `..` stays in it, since it may follow a symbolic link."
  @spec path!(term) :: String.t()
  def path!(path) when is_binary(path) and path != "" do
    if String.contains?(path, <<0>>), do: expected!("a path", path)
    if String.starts_with?(path, "~/"), do: Path.expand(path), else: Path.absname(path)
  end

  def path!(path) do
    if is_list(path) and path != [] and :io_lib.printable_unicode_list(path),
      do: path!(List.to_string(path)),
      else: expected!("a path", path)
  end

  @doc "The option `:lease` in milliseconds, or `nil` if it has no end."
  @spec lease!(keyword) :: non_neg_integer | nil
  def lease!(options) do
    case options[:lease] || 10_000 do
      :infinity ->
        nil

      time when is_integer(time) and time in 0..4_294_967_295 ->
        time

      other ->
        raise ArgumentError,
              ":lease must be a number of milliseconds or :infinity, got: #{inspect(other)}"
    end
  end

  @spec permissions!(keyword, default) :: non_neg_integer | default when default: term
  def permissions!(options, default) do
    case options[:permissions] do
      nil ->
        default

      mode when is_integer(mode) and mode in 0..0o777 ->
        mode

      other ->
        raise ArgumentError,
              ":permissions must be a file mode from 0 to 0o777, got: #{inspect(other)}"
    end
  end

  @spec expected!(String.t(), term) :: no_return
  def expected!(what, actual),
    do: raise(ArgumentError, "expected #{what}, got: #{inspect(actual, limit: 8)}")
end
